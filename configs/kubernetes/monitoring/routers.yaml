# Prometheus has to run in the namespace `monitoring`, which alone network.yaml lets reach the admin ports.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: routers  # add the labels that your Prometheus's podMonitorSelector asks for
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: adp-router}
  podMetricsEndpoints:
    - port: admin
      interval: 15s
      authorization:
        credentials: {name: tokens, key: read}
      relabelings:
        # The jobs are adp-front and adp-replica, since a request that passes through both is counted by both.
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: job
          replacement: adp-$1
        # The operator's label of this name would displace the router's.
        - {action: labeldrop, regex: endpoint}
