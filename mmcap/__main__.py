from mmcap.cli import main

main()
