{{- /* Takes (list $ NAME PART), and ends in `ingress`. */}}
{{- define "adp.policy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "adp.name" (initial .) }}
spec:
  podSelector:
    matchLabels: {{ include "adp.labels" (list (first .) (last .)) }}
  policyTypes: [Ingress]
  ingress:
{{- end }}

{{- define "adp.gatewayPeers" -}}
{{- if .Values.gateway.peers }}
{{- toYaml .Values.gateway.peers }}
{{- else -}}
- podSelector:  # the pods of your Gateway
    matchLabels: {gateway.networking.k8s.io/gateway-name: {{ quote .Values.gateway.name }}}
  {{- with .Values.gateway.namespace }}
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
  {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
# What these do not allow is closed, and that includes each port that the engine opens.
{{ include "adp.policy" (list . "monitoring-reaches-admin" "") }}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.monitoringNamespace }}}
      ports: [{port: 8081}]
{{- if .Values.front.enabled }}
---
{{ include "adp.policy" (list . "clients-reach-fronts" "front") }}
    - ports: [{port: 8080}]
{{- end }}
{{- if .Values.picker.enabled }}
---
# The picker's answers hold the engines' API keys and the sidecars' peer token, so only the gateway may ask it.
{{ include "adp.policy" (list . "gateway-reaches-pickers" "picker") }}
    - from: {{- include "adp.gatewayPeers" . | nindent 8 }}
      ports: [{port: 9002}]
{{- if .Values.replica.enabled }}
---
# Requests go from the gateway to the pod that the picker names.
{{ include "adp.policy" (list . "gateway-reaches-sidecars" "replica") }}
    - from: {{- include "adp.gatewayPeers" . | nindent 8 }}
      ports: [{port: 8080}]
{{- end }}
{{- end }}
{{- range $part := list "front" "picker" }}
{{- if and (get $.Values $part).enabled $.Values.replica.enabled }}
---
{{ include "adp.policy" (list $ (print $part "s-reach-sidecars") "replica") }}
    - from:
        - podSelector:
            matchLabels: {{ include "adp.labels" (list $ $part) }}
      ports: [{port: 8080}, {port: 8081}]
{{- end }}
{{- end }}
{{- end }}
