from moemesh.cli import main

raise SystemExit(main())
