"""A server of several processes.

The parent accepts connections and deals them out to fronts, which serve them. It also runs local
models' workers, follows the settings' files, and answers the operator's routes for all.
"""
