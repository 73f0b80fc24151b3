"""Train an xDeepFM on synthetic clicks, freeze it, and rank every item for one user."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from xdeepfm_kernels import XDeepFM, freeze

NUM_USERS, NUM_HOURS, NUM_ITEMS, NUM_GENRES = 40, 24, 200, 5

torch.manual_seed(0)
preferred_genre = torch.randint(NUM_GENRES, (NUM_USERS,))
item_genres = torch.randint(NUM_GENRES, (NUM_ITEMS,))

model = XDeepFM(
    [NUM_USERS, NUM_HOURS, NUM_ITEMS, NUM_GENRES], embedding_dim=8, cin_sizes=(16, 16), deep_sizes=(32,)
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(200):
    users, hours, items = (torch.randint(count, (512,)) for count in (NUM_USERS, NUM_HOURS, NUM_ITEMS))
    is_preferred = preferred_genre[users] == item_genres[items]
    clicks = torch.bernoulli(torch.where(is_preferred, 0.7, 0.05))
    logits = model(torch.stack([users, hours, items, item_genres[items]], dim=1))
    optimizer.zero_grad()
    binary_cross_entropy_with_logits(logits, clicks).backward()
    optimizer.step()

ranker = freeze(model)  # a copy for inference, with prepacked weights
user, hour, items = torch.tensor(7), torch.tensor(20), torch.arange(NUM_ITEMS)
candidates = torch.stack(torch.broadcast_tensors(user, hour, items, item_genres), dim=1)
top_items = ranker(candidates).sigmoid().topk(5)

print(f"User {user} prefers genre {preferred_genre[user]}.")
for item, probability in zip(top_items.indices, top_items.values, strict=True):
    print(f"item {item:3}   genre {item_genres[item]}   click probability {probability:.2f}")
