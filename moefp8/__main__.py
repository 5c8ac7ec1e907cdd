from moefp8.cli import main

raise SystemExit(main())
