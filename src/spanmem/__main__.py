from spanmem.cli import main

main()
