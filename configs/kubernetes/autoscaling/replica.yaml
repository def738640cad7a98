# KEDA scales the replicas on the fronts' demand. It needs ../monitoring. See docs/guides/kubernetes.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: replica
  namespace: adp-router
spec:
  scaleTargetRef: {name: replica}
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:  # slowly, as a queue goes on growing while a new replica loads its model
          stabilizationWindowSeconds: 60
          policies: [{type: Percent, value: 50, periodSeconds: 300}]
        scaleDown:  # a replica takes its cache with it
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(adp_demand_ranks{namespace="adp-router", job="adp-front", pool="Qwen/Qwen3-30B-A3B", role="both"})
        threshold: "2.4"  # 4 ranks a replica, each 60% full
        ignoreNullValues: "false"  # no data is an error, and not a demand of 0
