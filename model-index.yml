Import:
  - configs/vlc/metafile.yml
  - configs/self_retrieval/metafile.yml
