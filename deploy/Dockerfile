# Every service, with no torch. Build from the repository's root:
#   docker build --file deploy/Dockerfile --build-context bundle=BUNDLE --tag lendstream .

# Empty, unless --build-context replaces it with a bundle's folder.
FROM scratch AS bundle

FROM python:3.11-slim AS build
WORKDIR /source
COPY constraints.txt LICENSE pyproject.toml README.md ./
COPY lendstream lendstream
RUN python -m venv /opt/lendstream \
    && /opt/lendstream/bin/pip install --no-cache-dir --constraint constraints.txt ".[ingest,msk,services]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home lendstream \
    && install --directory --owner lendstream --group lendstream --mode 700 /data
COPY --from=build /opt/lendstream /opt/lendstream
COPY --from=bundle --chown=10001:10001 / /bundle
# The kernels are compiled for the host's processor on the first start, and kept on the volume.
ENV PATH=/opt/lendstream/bin:$PATH NUMBA_CACHE_DIR=/data/kernels PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["lendstream"]
CMD ["--help"]
