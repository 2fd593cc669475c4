# The base, with the CUDA image and one GPU for each pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - { name: seqserve, newName: seqserve-cuda }
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: seqserve
      spec:
        template:
          spec:
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: seqserve
                resources:
                  requests: { memory: 6Gi }
                  limits: { memory: 6Gi, nvidia.com/gpu: 1 }
  # CPU use says little about a GPU's load. This metric needs an adapter such as prometheus-adapter.
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: seqserve
      spec:
        metrics:
          - type: Pods
            pods:
              metric: { name: seqserve_queue_depth }
              target: { type: AverageValue, averageValue: "32" }
