# Checked against Kubernetes' schema, but not yet deployed to a cluster.
# Set the image, the model and the volume's storage class, then:
#   kubectl create secret generic loraplex --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: loraplex
spec:
  replicas: 2
  # More than the old pod's grace period and the new one's start-up probe together.
  progressDeadlineSeconds: 1500
  selector:
    matchLabels: {app.kubernetes.io/name: loraplex}
  strategy:
    # One replica at a time, without needing a spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: loraplex}
    spec:
      # More than the drain's delay and timeout, plus 30 s for the engine to close.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: loraplex
          image: registry.example.com/loraplex:0.1.0
          args: [serve, Qwen/Qwen2.5-7B-Instruct]
          env:
            - {name: LORAPLEX_HOST, value: 0.0.0.0}
            - {name: LORAPLEX_PORT, value: "8000"}
            - {name: LORAPLEX_ADAPTERS, value: /adapters}
            - {name: LORAPLEX_ADAPTER_HOST_MEMORY, value: 16GiB}
            # Time for every node and balancer to drop a pod that is being deleted.
            - {name: LORAPLEX_DRAIN_DELAY, value: "10"}
            - {name: LORAPLEX_DRAIN_TIMEOUT, value: "60"}
            - {name: LORAPLEX_LOG_FORMAT, value: json}
            # Inference routers send no key. This opens /metrics/router, which shows the names of
            # the adapters in use, and leaves /metrics behind the key. Without a router, remove it.
            - {name: LORAPLEX_PUBLIC_ROUTER_METRICS, value: "true"}
            - name: LORAPLEX_API_KEY
              valueFrom:
                secretKeyRef: {name: loraplex, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # Twenty minutes for the first download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 40Gi}
            limits: {memory: 40Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: adapters, mountPath: /adapters, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: adapters
          persistentVolumeClaim: {claimName: loraplex-adapters, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loraplex-adapters
spec:
  # Training jobs write adapter folders here, and every replica notices them.
  # safetensors makes files that only their owner can read, and fsGroup does not change files that
  # arrive later. So a job must run as user 10001, or end with `chmod -R a+rX` on its folder.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: loraplex
spec:
  selector: {app.kubernetes.io/name: loraplex}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: loraplex
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: loraplex}
