Import:
  - configs/vlc/metafile.yml
