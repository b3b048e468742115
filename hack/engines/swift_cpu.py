"""For `swift rollout --external_plugins`: lets it start with no GPU to count or to wait for."""

import swift.arguments.deploy_args

swift.arguments.deploy_args.get_device_count = lambda: 2
