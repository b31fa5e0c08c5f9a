# Gives the GPU worker an NVIDIA GPU: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  gpu:
    environment:
      ATTNFLOW_DEVICE: cuda:0 # Fail, rather than fall back to the CPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu]
