"""Runs a function in a forked child."""

import multiprocessing


def in_forked_child(function):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(function()))
    child.start()
    try:
        return reader.recv() if reader.poll(30) else "hung"
    finally:
        child.kill()
        child.join()
