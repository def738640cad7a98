{{- if .Values.replica.enabled }}
{{- $it := list . "replica" }}
{{- $engine := .Values.replica.engine }}
{{- $resources := deepCopy ($engine.resources | default dict) }}
{{- with $engine.gpuResource }}
{{- $limits := $resources.limits | default dict }}
{{- if not (hasKey $limits .) }}{{ $_ := set $resources "limits" (set $limits . $.Values.replica.ranks) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "adp.name" $it }}
automountServiceAccountToken: false
---
{{ include "adp.budget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "adp.name" $it }}
spec:
  {{- if not (kindIs "invalid" .Values.replica.replicas) }}
  replicas: {{ .Values.replica.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3900  # a model may take an hour to load
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # needs no spare GPUs
  selector:
    matchLabels: {{ include "adp.labels" $it }}
  template:
    metadata: {{- include "adp.podMetadata" $it | nindent 6 }}
    spec:
      serviceAccountName: {{ include "adp.name" $it }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 50 }}  # the preStop sleep, timeouts.drain, and time for the engine to stop
      {{- include "adp.pod" (list . .Values.replica) | nindent 6 }}
      # Kubernetes stops a restartable init container only after the others have ended. So the engine is one: it goes
      # on serving until the router has drained its streams.
      initContainers:
        - name: engine
          image: {{ include "adp.image" $engine.image }}
          restartPolicy: Always
          command: [vllm, serve]
          args:
            - {{ toYaml .Values.model }}
            - --host=127.0.0.1  # every request comes through the router
            - --port=8000
            - --data-parallel-size={{ .Values.replica.ranks }}
            {{- with $engine.args }}{{ toYaml . | nindent 12 }}{{ end }}
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - >-
              --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
              "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5600"}
          {{- include "adp.env" (list (include "adp.engineVariables" .) $engine.env) | nindent 10 }}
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
          resources: {{- toYaml $resources | nindent 12 }}
          {{- include "adp.confined" . | nindent 10 }}
          volumeMounts:
            - {name: engine-cache, mountPath: /cache}
            - {name: engine-scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        {{- include "adp.routerContainer" (list . "sidecar") | nindent 8 }}
            - {name: snapshots, mountPath: /var/lib/adp-router}
      volumes:
        - {name: config, configMap: {name: {{ include "adp.name" (list . "sidecar") }}}}
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
        - {name: snapshots, emptyDir: {sizeLimit: 1Gi}}  # outlasts a restart of the router, as the engine's cache does
        {{- with $engine.cacheVolume }}
        - {{ merge (dict "name" "engine-cache") . | toJson }}
        {{- else }}
        - {name: engine-cache, emptyDir: {}}
        {{- end }}
        - {name: engine-scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
{{- end }}
