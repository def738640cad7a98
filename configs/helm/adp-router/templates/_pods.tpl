{{/* The fields that every pod has. Takes (list $ VALUES-OF-THE-PART). */}}
{{- define "adp.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := merge (pick (last .) "nodeSelector" "tolerations" "affinity") (pick (first .).Values "imagePullSecrets") }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "adp.podMetadata" -}}
labels: {{ include "adp.labels" . }}
{{- with (get (first .).Values (last .)).podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "adp.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "adp.hubToken" -}}
- {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote .Values.secrets.hub }}, key: token, optional: true}}}
{{- end }}

{{/* Takes (list LINES GIVEN). A given variable replaces the line of its name, as a name may not come twice. */}}
{{- define "adp.env" -}}
env:
{{- $given := last . | default list }}
{{- range $line := first . | trim | splitList "\n" }}
{{- $isReplaced := false }}
{{- range $given }}{{ $isReplaced = or $isReplaced (eq .name (first (fromYamlArray $line)).name) }}{{ end }}
{{- if not $isReplaced }}{{ nindent 2 $line }}{{ end }}
{{- end }}
{{- with $given }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "adp.engineVariables" -}}
- {name: HOME, value: /cache}
- {name: USER, value: vllm}  # the image has no name for this user id
{{ include "adp.hubToken" . }}
{{- end }}

{{- define "adp.routerVariables" -}}
{{- $ := first . }}
{{- range list "peer" "read" "admin" }}
{{- if or (ne . "peer") $.Values.replica.enabled }}
- {name: {{ upper . }}_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote $.Values.secrets.tokens }}, key: {{ . }}}}}
{{- end }}
{{- end }}
{{- if ne (last .) "sidecar" }}
{{ include "adp.hubToken" $ }}
{{- end }}
{{- end }}

{{- define "adp.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "adp.name" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "adp.labels" . }}
{{- end }}

{{/* It ends in volumeMounts, to which the caller may add. */}}
{{- define "adp.routerContainer" -}}
{{- $ := first . }}
{{- $part := last . }}
{{- $values := eq $part "sidecar" | ternary $.Values.replica.sidecar (get $.Values $part) -}}
- name: router
  image: {{ include "adp.image" $.Values.image }}
  ports:
    {{- if eq $part "picker" }}
    - {name: extproc, containerPort: 9002}
    {{- else }}
    - {name: http, containerPort: 8080}
    {{- end }}
    - {name: admin, containerPort: 8081}
  {{- include "adp.env" (list (include "adp.routerVariables" .) $values.env) | nindent 2 }}
  startupProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 2, failureThreshold: 90}
  livenessProbe: {httpGet: {path: /healthz, port: admin}, timeoutSeconds: 5, failureThreshold: 6}
  readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 2}
  lifecycle:
    preStop: {sleep: {seconds: 10}}  # until those who send to the pod have heard that it is going
  # A limit on CPU would throttle the router, and make probes miss their deadline.
  resources: {{- toYaml $values.resources | nindent 4 }}
  {{- include "adp.confined" . | nindent 2 }}
  volumeMounts:
    - {name: config, mountPath: /etc/adp-router, readOnly: true}
    - {name: scratch, mountPath: /tmp}
{{- end }}

{{/* What a front and a picker share: an account that has the Role given as a third item, a budget and the pods. */}}
{{- define "adp.routers" -}}
{{- $ := first . }}
{{- $part := index . 1 }}
{{- $it := list $ $part }}
{{- $values := get $.Values $part }}
{{- $certificate := get $values "tlsSecret" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "adp.name" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "adp.name" $it }}-finds-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "adp.name" (list $ (last .)) }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "adp.name" $it }}}
---
{{ include "adp.budget" $it }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "adp.name" $it }}
spec:
  {{- if not (kindIs "invalid" $values.replicas) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "adp.labels" $it }}
  template:
    metadata: {{- include "adp.podMetadata" $it | nindent 6 }}
    spec:
      serviceAccountName: {{ include "adp.name" $it }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 20 }}  # the preStop sleep, timeouts.drain, and some more
      {{- include "adp.pod" (list $ $values) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "adp.labels" $it }}
      containers:
        {{- include "adp.routerContainer" $it | nindent 8 }}
            {{- if $certificate }}
            - {name: certificate, mountPath: /etc/adp-router-tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "adp.name" $it }}}}
        - {name: scratch, emptyDir: {sizeLimit: 1Gi}}
        {{- with $certificate }}
        - {name: certificate, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- end }}
