from cudrv._cli import main

raise SystemExit(main())
