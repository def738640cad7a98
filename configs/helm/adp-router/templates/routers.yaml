{{- /* Routers reload a changed file, so no checksum restarts their pods. */}}
{{- if .Values.front.enabled }}
---
{{ include "adp.configMap" (list . "front" .Values.front) }}
{{- end }}
{{- if .Values.picker.enabled }}
---
{{ include "adp.configMap" (list . "picker" .Values.picker) }}
{{- end }}
{{- if .Values.replica.enabled }}
---
{{ include "adp.configMap" (list . "sidecar" .Values.replica.sidecar) }}
{{- end }}
