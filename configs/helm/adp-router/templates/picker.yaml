{{- if .Values.picker.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "adp.name" (list . "follow-pool") }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ include "adp.name" (list . "replicas") }}]
    verbs: [list, watch]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "adp.name" (list . "picker") }}
spec:
  selector: {{ include "adp.labels" (list . "picker") }}
  ports:
    - name: grpc-extproc
      port: 9002
      targetPort: extproc
      appProtocol: {{ if .Values.picker.tlsSecret }}http2{{ else }}kubernetes.io/h2c{{ end }}
---
{{ include "adp.routers" (list . "picker" "follow-pool") }}
{{- end }}
