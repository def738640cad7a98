{{/* Most helpers take (list $ PART), where PART is front, picker, replica or sidecar. */}}

{{- define "adp.instance" -}}
{{- if kindIs "string" .Values.instance }}
{{- .Values.instance }}
{{- else if regexMatch "^[a-z][a-z0-9-]*$" .Release.Name }}
{{- .Release.Name }}
{{- else }}
{{- fail "a Service's name must begin with a letter and have no dot; rename the release, or set instance" }}
{{- end }}
{{- end }}

{{- define "adp.name" -}}
{{- with include "adp.instance" (first .) }}{{ . }}-{{ end }}{{ last . -}}
{{- end }}

{{/* As a flow mapping. An empty PART stands for all the release's pods. */}}
{{- define "adp.labels" -}}
{app.kubernetes.io/name: adp-router
{{- with last . }}, app.kubernetes.io/component: {{ . }}{{ end }}
{{- with include "adp.instance" (first .) }}, app.kubernetes.io/instance: {{ quote . }}{{ end }}}
{{- end }}

{{/* The labels of the pods that serve the model. */}}
{{- define "adp.servingLabels" -}}
{{- if .Values.replica.enabled }}
{{- if or .Values.engines.labels .Values.engines.endpoint (ne (toJson .Values.engines.ports) "[8000]") }}
{{- fail "engines is for pods of your own; set replica.enabled to false" }}
{{- end }}
{{- include "adp.labels" (list . "replica") }}
{{- else if .Values.engines.labels }}
{{- toJson .Values.engines.labels }}
{{- else }}
{{- fail "with replica.enabled false, no pod serves the model; give the labels of yours as engines.labels" }}
{{- end }}
{{- end }}

{{- define "adp.image" -}}
{{ .repository }}{{ with .tag }}:{{ . }}{{ end }}
{{- end }}
