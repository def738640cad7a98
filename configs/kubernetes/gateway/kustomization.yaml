# Two pickers for your Gateway, before two vLLM replicas. Apply it in place of the folder above.
# See docs/guides/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: adp-router
resources:
  - namespace.yaml
  - picker.yaml
  - pool.yaml
  - replica.yaml
  - network.yaml
images:
  - {name: adp-router, newTag: 0.2.0}  # add newName: where you have pushed it
  - {name: vllm/vllm-openai, newTag: v0.32.0}
configMapGenerator:
  - {name: picker, files: [router.yaml=routers/picker.yaml]}
  - {name: sidecar, files: [router.yaml=routers/sidecar.yaml]}
generatorOptions:
  disableNameSuffixHash: true  # routers reload a changed file; a new name would restart the engines
