# The base at a laptop's size, as for kind or k3s, and a job that makes the starter models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, job.yaml]
patches:
  # Their local-path storage leaves a ReadWriteMany claim pending. Its volume is tied to one node,
  # so every pod is scheduled there, and pods on one node can share a ReadWriteOnce volume.
  - target: { kind: PersistentVolumeClaim }
    patch: |
      - { op: replace, path: /spec/accessModes, value: [ReadWriteOnce] }
  # The replicas must leave the job room on that node, or they would wait for it for good.
  - target: { kind: Deployment }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests
        value: { cpu: 250m, memory: 512Mi }
  - target: { kind: HorizontalPodAutoscaler }
    patch: |
      - { op: replace, path: /spec/minReplicas, value: 1 }
      - { op: replace, path: /spec/maxReplicas, value: 2 }
