apiVersion: apps/v1
kind: Deployment
metadata:
  name: seqserve
spec:
  # No `replicas`: the autoscaler owns that field.
  selector:
    matchLabels: { app.kubernetes.io/name: seqserve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: seqserve }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # The Service would otherwise set SEQSERVE_PORT to tcp://ADDRESS:80.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 80 # the drain, and the 60 s that a request may take
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: seqserve }
      containers:
        - name: seqserve
          image: seqserve:0.1.0
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          env:
            # Keeps accepting after SIGTERM, until every proxy has dropped this pod.
            - { name: SEQSERVE_DRAIN_SECONDS, value: "10" }
            - { name: SEQSERVE_GRPC_PORT, value: "8001" }
            - name: SEQSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: seqserve, key: api-key, optional: true }
            - name: SEQSERVE_RECORD # a postgresql:// URL, which all replicas share
              valueFrom:
                secretKeyRef: { name: seqserve, key: record, optional: true }
          # The CPU limit sets the number of workers.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          # Not readiness: a pod that waits for its first model must not be restarted.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: seqserve-models }
        - name: tmp # the workers share their metrics there
          emptyDir: { medium: Memory, sizeLimit: 64Mi }
