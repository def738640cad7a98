{{- if .Values.front.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "adp.name" (list . "find-pods") }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "adp.name" (list . "front") }}
spec:
  type: {{ .Values.front.service.type }}
  selector: {{ include "adp.labels" (list . "front") }}
  ports:
    - {name: http, port: {{ .Values.front.service.port }}, targetPort: http}
---
{{ include "adp.routers" (list . "front" "find-pods") }}
{{- end }}
