{{- if .Values.picker.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "adp.name" (list . "replicas") }}
spec:
  selector:
    matchLabels: {{ include "adp.servingLabels" . }}
  targetPorts:
    {{- range .Values.replica.enabled | ternary (list 8080) .Values.engines.ports }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "adp.name" (list . "picker") }}
    port: {number: 9002}
    failureMode: FailClose  # a request that went round the picker would have no tenant's check and no salt
{{- if .Values.gateway.route }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "adp.name" (list . "replicas") }}
spec:
  parentRefs:
    - name: {{ quote .Values.gateway.name }}  # your Gateway
      {{- with .Values.gateway.namespace }}
      namespace: {{ quote . }}
      {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "adp.name" (list . "replicas") }}}
      timeouts: {request: 0s}  # none, as a stream may last for minutes
{{- end }}
{{- end }}
