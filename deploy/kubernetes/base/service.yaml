apiVersion: v1
kind: Service
metadata:
  name: seqserve
spec:
  selector: { app.kubernetes.io/name: seqserve }
  ports:
    - { name: http, port: 80, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
