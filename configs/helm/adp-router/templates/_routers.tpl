{{/* The routers' configurations. */}}

{{/* Takes (list $ PORT). */}}
{{- define "adp.listen" -}}
{{ if (first .).Values.ipv6 }}"[::]:{{ last . }}"{{ else }}0.0.0.0:{{ last . }}{{ end }}
{{- end }}

{{- define "adp.config.front" -}}
{{- $selector := list }}
{{- range $key, $value := include "adp.servingLabels" . | fromYaml }}
{{- $selector = append $selector (printf "%s=%s" $key $value) }}
{{- end }}
{{- if and (not .Values.replica.enabled) (gt (len .Values.engines.ports) 1) }}
{{- fail "a front finds one port on each pod; give one in engines.ports, or set front.enabled to false" }}
{{- end -}}
# A front: it finds the replicas' pods, probes their sidecars, and chooses a rank.
listen: {{ include "adp.listen" (list . 8080) }}
{{ include "adp.config.choosing" . }}
        discover:
          selector: {{ join "," $selector }}
{{- end }}

{{- define "adp.config.picker" -}}
# A picker: it finds the pods of the InferencePool, probes their sidecars, and tells the gateway which rank to use.
listen: 127.0.0.1:8080  # clients come through the gateway
extproc:
  listen: {{ include "adp.listen" (list . 9002) }}
  {{- if .Values.picker.tlsSecret }}
  tls: {cert: /etc/adp-router-tls/tls.crt, key: /etc/adp-router-tls/tls.key}
  {{- end }}
{{ include "adp.config.choosing" . }}
        discover:
          inference_pool: {{ include "adp.name" (list . "replicas") }}
{{- end }}

{{- define "adp.config.choosing" -}}
admin:
  listen: {{ include "adp.listen" (list . 8081) }}
  tokens:
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
timeouts:
  drain: {{ int .Values.drainSeconds }}s
pools:
  - model: {{ toYaml .Values.model }}
    tokenizer: {{ .Values.tokenizer | default .Values.model | toYaml }}
    endpoints:
      {{- if .Values.replica.enabled }}
      - url: http://pod:8080  # each pod's address takes the host's place
        engine: adp-router
        {{- if kindIs "bool" .Values.replica.lockstep }}
        lockstep: {{ .Values.replica.lockstep }}
        {{- end }}
        cache: {token: "${PEER_TOKEN}"}
      {{- else }}
      - url: http://pod:{{ first .Values.engines.ports }}
      {{- end }}
{{- end }}

{{- define "adp.config.sidecar" -}}
# A sidecar: it mirrors the caches of its pod's ranks, and answers probes. Fronts or pickers tokenize for it.
listen: {{ include "adp.listen" (list . 8080) }}
admin:
  listen: {{ include "adp.listen" (list . 8081) }}
  tokens:
    peer: ["${PEER_TOKEN}"]
    read: ["${READ_TOKEN}"]
    admin: ["${ADMIN_TOKEN}"]
timeouts:
  drain: {{ int .Values.drainSeconds }}s
snapshots:
  folder: /var/lib/adp-router
pools:
  - model: {{ toYaml .Values.model }}
    endpoints:
      - name: engine
        url: http://127.0.0.1:8000
        ranks: {{ .Values.replica.ranks }}
        {{- if kindIs "bool" .Values.replica.lockstep }}
        lockstep: {{ .Values.replica.lockstep }}
        {{- end }}
        cache: {source: events, address: "tcp://127.0.0.1:5557", replay: "tcp://127.0.0.1:5600", bind: true}
{{- end }}

{{/* Takes (list $ PART VALUES-OF-THE-PART). The text keeps its comments unless something is merged into it. */}}
{{- define "adp.configMap" -}}
{{- $ := first . }}
{{- $part := index . 1 }}
{{- $values := last . }}
{{- $text := include (print "adp.config." $part) $ }}
{{- $endpoint := $.Values.replica.enabled | ternary dict $.Values.engines.endpoint }}
{{- if or $values.config $values.pool $endpoint }}
{{- $config := fromYaml $text }}
{{- $pool := first $config.pools }}
{{- $_ := mergeOverwrite (first $pool.endpoints) (deepCopy $endpoint) }}
{{- $_ := mergeOverwrite $pool (deepCopy ($values.pool | default dict)) }}
{{- $text = mergeOverwrite $config (deepCopy ($values.config | default dict)) | toYaml }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "adp.name" (list $ $part) }}
data:
  router.yaml: | {{- nindent 4 $text }}
{{- end }}
