# Build deploy/Dockerfile, push it to your registry, and name it here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - transmitter.yaml
  - vllm.yaml
images:
  - name: epaup
    newName: registry.example.com/epaup
    newTag: 0.1.0
