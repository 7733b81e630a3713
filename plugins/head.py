"""A tile of logits through the NumPy logprob and sampling plugins, in the order that the kernels take."""

import numpy as np

from logitrt.plugins.arrays import Array
from logitrt.plugins.logprobs import score_token, write_record
from logitrt.plugins.records import LOGPROB, START_WORDS, TOKEN, Draw, record_bounds
from logitrt.plugins.sampling import draw_token


def answer_rows(logits: Array, rows: Array, chosen_ids: Array, last_tokens: Array) -> Array:
    """The records (int32 words, end to end) for `rows` (`HEAD_ROW`s). Drawn tokens also go to `last_tokens`."""
    bounds = record_bounds(rows, logits.shape[1]).tolist()
    records = np.zeros(bounds[-1], np.int32)
    for index, fields in enumerate(rows.tolist()):
        target, top, chosen_at, chosen, full, temperature = fields[2:8]
        row, position, stream, draw_temperature, top_k, top_p, processed_top = fields[8:]
        record = records[bounds[index] : bounds[index + 1]]
        ids = chosen_ids[chosen_at : chosen_at + chosen] if chosen else None
        logprobs = write_record(record, logits[index], target, top, ids, full, temperature)
        if row < 0:
            continue
        if (draw_temperature > 0 or processed_top >= 0) and not np.isnan(record.view(np.float32)[LOGPROB]):
            token, processed = draw_token(logits[index], Draw(draw_temperature, top_k, top_p, stream), position)
            score_token(record, logprobs, token)
            if processed_top >= 0:
                write_record(record[-START_WORDS - 2 * processed_top :], processed, token, processed_top)
        last_tokens[row] = record[TOKEN]
    return records
