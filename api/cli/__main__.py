from logitrt.api.cli import main

main(prog_name="logitrt")
