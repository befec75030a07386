# docker compose -f docker-compose.yml -f deploy/compose.cuda.yml up
# The host needs an NVIDIA driver and the NVIDIA Container Toolkit.
services:
  gateway:
    image: briskgate-gateway-cuda # or the CPU image, once built, would be reused
    pull_policy: build
    build:
      target: torch
    environment:
      BRISKGATE_DEVICE: ${BRISKGATE_DEVICE:-cuda} # so that a missing GPU stops the start
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
