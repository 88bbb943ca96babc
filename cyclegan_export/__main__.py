from cyclegan_export.cli.main import main

main()
