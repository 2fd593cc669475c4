# The base, with a file of API keys that can change without a restart:
# kubectl create secret generic seqserve-keys --from-file=api-keys
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  # The whole folder is mounted, since a file that is mounted with `subPath` is never updated.
  - target: { kind: Deployment }
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: { name: keys, secret: { secretName: seqserve-keys } }
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: { name: keys, mountPath: /keys, readOnly: true }
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: { name: SEQSERVE_API_KEY_FILE, value: /keys/api-keys }
