# A tag vX.Y.Z publishes the image and the chart to the repository owner's container registry.
# Repository variables: REGISTRY_HOST is the host of GitHub's container registry, and TORCH_INDEX_URL the
# index of PyTorch's CPU builds.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY_HOST: ${{ vars.REGISTRY_HOST }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Check the tag against the chart's version
        run: |
          version=$(yq .version deploy/helm/Chart.yaml)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but the chart's version is $version" >&2
            exit 1
          fi
          echo "VERSION=$version" >> "$GITHUB_ENV"
          echo "REGISTRY=$REGISTRY_HOST/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_ENV"
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "$REGISTRY_HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login "$REGISTRY_HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Publish the image
        env:
          TORCH_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}
        run: |
          image="$REGISTRY/triton-model-operator:$VERSION"
          make image IMAGE="$image"
          docker run --rm --read-only "$image" crd | diff - deploy/crds/tritonmodels.yaml
          docker push "$image"
      - name: Publish the chart
        run: |
          yq --inplace '.image.repository = strenv(REGISTRY) + "/triton-model-operator"' deploy/helm/values.yaml
          helm package deploy/helm --destination dist
          helm push "dist/triton-model-operator-$VERSION.tgz" "oci://$REGISTRY/charts"
