# Written from the Helm chart by scripts/kubernetes/manifests.py.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replica
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: replica
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replica
spec:
  replicas: 2
  progressDeadlineSeconds: 3900  # a model may take an hour to load
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # needs no spare GPUs
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adp-router, app.kubernetes.io/component: replica}
    spec:
      serviceAccountName: replica
      terminationGracePeriodSeconds: 350  # the preStop sleep, timeouts.drain, and time for the engine to stop
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # Kubernetes stops a restartable init container only after the others have ended. So the engine is one: it goes
      # on serving until the router has drained its streams.
      initContainers:
        - name: engine
          image: vllm/vllm-openai
          restartPolicy: Always
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-30B-A3B
            - --host=127.0.0.1  # every request comes through the router
            - --port=8000
            - --data-parallel-size=4
            - --enable-expert-parallel
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - >-
              --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5600"}
          env:
            - {name: HOME, value: /cache}
            - {name: USER, value: vllm}  # the image has no name for this user id
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: "hub", key: token, optional: true}}}
          startupProbe:
            exec:
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 10
            failureThreshold: 360  # an hour to fetch and load the model
          livenessProbe:
            exec:
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              nvidia.com/gpu: 4
            requests:
              cpu: "8"
              memory: 64Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: engine-cache, mountPath: /cache}
            - {name: engine-scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        - name: router
          image: adp-router
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
          env:
            - {name: PEER_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: peer}}}
            - {name: READ_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: read}}}
            - {name: ADMIN_TOKEN, valueFrom: {secretKeyRef: {name: "tokens", key: admin}}}
          startupProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 2}
          lifecycle:
            preStop: {sleep: {seconds: 10}}  # until those who send to the pod have heard that it is going
          # A limit on CPU would throttle the router, and make probes miss their deadline.
          resources:
            limits:
              memory: 3Gi
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/adp-router, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: snapshots, mountPath: /var/lib/adp-router}
      volumes:
        - {name: config, configMap: {name: sidecar}}
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
        - {name: snapshots, emptyDir: {sizeLimit: 1Gi}}  # outlasts a restart of the router, as the engine's cache does
        - {name: engine-cache, emptyDir: {}}
        - {name: engine-scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
