# serve run deploy/ray/serve.yaml
http_options: { host: 127.0.0.1, port: 8000 }

applications:
  - name: seqserve
    import_path: seqserve.service.ray_serve:build
    # Any flag of `seqserve serve`. On a cluster, give a folder that every node sees.
    args: { models: models }
    deployments:
      - { name: seqserve, num_replicas: 2 }
