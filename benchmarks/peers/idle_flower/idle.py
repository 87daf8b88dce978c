import random
import time

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)


@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["nodes"]:
        time.sleep(0.1)
    for _ in range(4):
        grid.send_and_receive(
            [Message(RecordDict(), n, "train") for n in random.sample(nodes, 100)]
        )
        print(f"round ended at {time.time()} with accuracy 0", flush=True)
