-- Return 1 if the ACL allows the current user to rename KEYS[1].
return redis.acl_check_cmd('RENAME', KEYS[1], KEYS[1])
