from surestep.cli.main import main

raise SystemExit(main())
