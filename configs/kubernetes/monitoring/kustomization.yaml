# Has the Prometheus operator scrape every router. Apply it after the folder above, or after split/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: adp-router
resources:
  - routers.yaml
