# LOGITRT_API_KEY=… docker compose -f deploy/compose.yaml --profile cpu up      (or --profile gpu)
x-server: &server
  environment:
    LOGITRT_MODEL: ${LOGITRT_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    LOGITRT_API_KEY: ${LOGITRT_API_KEY:?set LOGITRT_API_KEY to a key of your own}
    HF_TOKEN:
  ports:
    - 127.0.0.1:8000:8000
  volumes:
    - engines:/var/lib/logitrt
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # running requests get 30
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true

services:
  cpu:
    <<: *server
    profiles: [cpu]
    image: logitrt:cpu
    build:
      context: ..
      target: cpu
  gpu:
    <<: *server
    profiles: [gpu]
    image: logitrt:gpu
    build:
      context: ..
      target: gpu
      args:
        GPU_EXTRA: ${GPU_EXTRA:-rtx}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  engines:
