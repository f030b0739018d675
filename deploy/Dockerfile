# From the top of the checkout: docker build -f deploy/Dockerfile -t REGISTRY/longwatch:0.3.0 .
ARG PYTHON_IMAGE=python:3.13-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY LICENSE README.md pyproject.toml requirements-dev.txt ./
COPY longwatch longwatch
# The constraints hold the dependencies to the versions that the tests ran with.
RUN python -m venv /opt/longwatch \
 && /opt/longwatch/bin/pip install --no-cache-dir --constraint requirements-dev.txt '.[aws]'

# Temporal's CLI, which is also the server of --embedded-temporal. It comes from conda-forge, in the version
# that the tests ran with.
FROM build AS temporal
RUN /opt/longwatch/bin/pip install --no-cache-dir --constraint requirements-dev.txt py-rattler \
 && /opt/longwatch/bin/python -c \
    "import shutil; from longwatch.process.binaries import find_binary; shutil.copy(find_binary('temporal'), '/temporal')"

FROM ${PYTHON_IMAGE}
COPY --from=temporal /temporal /usr/local/bin/temporal
COPY --from=build /opt/longwatch /opt/longwatch
# The user has no entry in /etc/passwd, and so no home of its own.
ENV PATH=/opt/longwatch/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
# Modules copied here can be named in --controllers.
WORKDIR /app
# A number, since the kubelet cannot check runAsNonRoot against a name.
USER 65532:65532
ENTRYPOINT ["longwatch"]
CMD ["--help"]
