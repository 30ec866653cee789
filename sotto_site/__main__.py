from sotto_site.cli import main

main()
