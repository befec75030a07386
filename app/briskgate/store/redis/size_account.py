"""The Lua that starts each script which counts the bytes of things that expire."""


def size_account(total_field: str) -> str:
    """KEYS[1] is a sorted set of names by expiry, and KEYS[2] a hash of their sizes with the total.

    `total_field` is stored in that hash, so an account must keep the one that it has.
    """
    return f"""
local by_expiry, sizes = KEYS[1], KEYS[2]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local function forget(name)
  local size = tonumber(redis.call('HGET', sizes, name))
  redis.call('ZREM', by_expiry, name)
  if size then
    redis.call('HDEL', sizes, name)
    redis.call('HINCRBY', sizes, '{total_field}', 0 - size)
  end
end
"""
