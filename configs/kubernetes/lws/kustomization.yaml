# Replicas of two nodes each, for the fronts of the folder above.
# See docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: adp-router
resources:
  - group.yaml
images:
  - {name: adp-router, newTag: 0.2.0}  # add newName: where you have pushed it
  - {name: vllm/vllm-openai, newTag: v0.32.0}
configMapGenerator:
  - {name: group-sidecar, files: [router.yaml=sidecar.yaml]}
generatorOptions:
  disableNameSuffixHash: true
