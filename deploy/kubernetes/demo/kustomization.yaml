# The base, and a job that fills its volume with the starter models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, job.yaml]
