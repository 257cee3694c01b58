# For Kubernetes 1.30 or later. docs/deploy.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: firstlight
spec:
  replicas: 1
  progressDeadlineSeconds: 2400  # the startup probe's 30 minutes, and the image's pull
  selector:
    matchLabels: {app.kubernetes.io/name: firstlight}
  template:
    metadata:
      labels: {app.kubernetes.io/name: firstlight}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 40  # `preStop`, then `--shutdown-timeout`, then the last bytes
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: firstlight
          image: registry.example/firstlight:tag  # where you pushed deploy/Dockerfile's image
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --port=8000
            - --shutdown-timeout=25
            - --log-format=json
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: firstlight, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: firstlight, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The limits set the number of kernel threads and the size of the KV cache.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          # 503 through the download and the load. A start that fails exits at once, so a long allowance costs nothing.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Only for a stuck front. The front replaces a dead or stuck engine itself, and answers 200 meanwhile.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # After SIGTERM new requests get 503, so first let the pod leave the Service.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}  # a PersistentVolumeClaim would spare each new pod the download
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: firstlight
spec:
  selector: {app.kubernetes.io/name: firstlight}
  ports:
    - {name: http, port: 8000, targetPort: http}
