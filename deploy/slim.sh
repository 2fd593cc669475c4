#!/bin/sh
# Deletes from the serving image's packages what seqserve never loads.
set -eu
cd /opt/seqserve/lib/*/site-packages

# tokenizers brings these to download from the hub, which only the training image does.
pip uninstall --yes huggingface-hub hf-xet fsspec httpx2 httpcore2 pyyaml tqdm

find numpy pandas pyarrow -name tests -prune -exec rm -r {} +

# Arrow's network clients, its headers and sources, and two spare copies of each Python library.
for part in flight s3 gcs azure; do rm pyarrow/*"$part"*.so*; done
rm -r pyarrow/include pyarrow/src pyarrow/libarrow_python*.so pyarrow/libarrow_python*.so.*.0.0

# The Python module holds the whole runtime. This library is a second copy, for C programs.
rm onnxruntime/capi/libonnxruntime.so.*
rm -r onnxruntime/quantization onnxruntime/tools onnxruntime/transformers

# Sources for compilers and translators.
find . \( -name '*.p[xy][dx]' -o -name '*.pxi' -o -name '*.po' -o -name '*.h' -o -name '*.hpp' -o -name '*.pyi' \) -delete

find adbc_driver_* chardet grpc httptools pandas pyarrow pydantic_core tokenizers uvloop \
    -name '*.so*' -exec strip --strip-unneeded {} +
