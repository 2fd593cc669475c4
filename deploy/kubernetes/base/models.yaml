apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: seqserve-models
spec:
  accessModes: [ReadWriteMany] # every replica reads it, and picks up new versions by itself
  resources:
    requests: { storage: 10Gi }
