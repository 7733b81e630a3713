# Push the gpu image to your registry and name it below. Then:
#   kubectl create secret generic logitrt --from-literal=LOGITRT_API_KEY=…
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: logitrt-engines
spec:
  accessModes: [ReadWriteOnce] # several replicas need ReadWriteMany
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: logitrt
spec:
  replicas: 1
  strategy:
    type: Recreate # a rolling update would need a second GPU, and the volume twice
  selector:
    matchLabels:
      app: logitrt
  template:
    metadata:
      labels:
        app: logitrt
    spec:
      terminationGracePeriodSeconds: 50 # 5 to leave the Service, 30 for running requests, and some to spare
      enableServiceLinks: false # or the Service below would set LOGITRT_PORT to a URL
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: logitrt
          image: logitrt:gpu
          env:
            - name: LOGITRT_MODEL
              value: HuggingFaceTB/SmolLM2-135M-Instruct
          envFrom:
            - secretRef:
                name: logitrt
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          startupProbe: # the first start downloads and builds the model
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: engines, mountPath: /var/lib/logitrt }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: engines
          persistentVolumeClaim:
            claimName: logitrt-engines
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: logitrt
spec:
  selector:
    app: logitrt
  ports:
    - name: http
      port: 8000
      targetPort: http
