# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  seqserve:
    build: { target: cuda }
    image: seqserve-cuda
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
