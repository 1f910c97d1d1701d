"""The three examples that each --help starts with: a purpose, and the arguments of `ggufsmith`."""

EXAMPLES = {
    "": (
        (
            "Quantize a model from the Hub to the size of Q4_K_M, and measure what was lost",
            "quantize Qwen/Qwen3-8B",
        ),
        (
            "Make the most accurate file that fits this machine, calibrated on your chats",
            "quantize my-finetune/ --fit auto --calibration chats.jsonl",
        ),
        (
            "See whether the file still replies as the original does",
            "evaluate my-finetune-Q4_K_M.gguf -f chats.jsonl --reference my-finetune/",
        ),
    ),
    "quantize": (
        ("Make a file of the size of Q4_K_M, and measure what was lost", "quantize Qwen/Qwen3-8B"),
        (
            "Make the most accurate file that fits 8 GiB of memory, calibrated on your chats",
            "quantize my-finetune/ --fit 8GiB --calibration chats.jsonl",
        ),
        (
            "Make the usual sizes with a model card, and upload them to the Hub",
            "quantize Qwen/Qwen3-8B --ladder --upload",
        ),
    ),
    "convert": (
        ("Write a GGUF file in the checkpoint's own precision", "convert Qwen/Qwen3-8B"),
        ("Write it in 8 bits", "convert my-finetune/ --type q8_0"),
        ("Write a LoRA adapter for llama.cpp's --lora", "convert my-adapter/ --adapter-only"),
    ),
    "imatrix": (
        ("Measure on the built-in text", "imatrix Qwen/Qwen3-8B -o imatrix.gguf"),
        (
            "Measure on 100 chunks of your own text",
            "imatrix my-finetune/ -f chats.jsonl --chunks 100 -o imatrix.gguf",
        ),
        ("Merge two imatrix files", "imatrix code.gguf prose.gguf -o imatrix.gguf"),
    ),
    "batch": (
        ("See what a job would make, and what it needs", "batch job.toml --dry-run"),
        ("Run the job, or resume it", "batch job.toml"),
        (
            "Upload each file as it is finished, and free its space",
            "batch job.toml --upload --delete-uploaded",
        ),
    ),
    "compare": (
        (
            "Compare two files with their original",
            "compare Q4_K_M.gguf Q5_K_M.gguf --reference Qwen/Qwen3-8B",
        ),
        (
            "Compare them on your chats, and name the plot",
            "compare Q4_K_M.gguf Q5_K_M.gguf --reference my-finetune/ -f chats.jsonl -o plot.svg",
        ),
        (
            "Count the right answers to arithmetic questions",
            "compare Q4_K_M.gguf Q5_K_M.gguf --reference my-finetune/ -f sums.jsonl --scorer number",
        ),
    ),
    "evaluate": (
        (
            "Judge the replies to chats or prompts against the original's",
            "evaluate model.gguf -f chats.jsonl --reference my-finetune/",
        ),
        (
            "Fail unless nine in ten replies end in the right number",
            "evaluate model.gguf -f sums.jsonl --scorer number --min-expected 0.9",
        ),
        (
            "Score HellaSwag as llama-perplexity does",
            "evaluate model.gguf -f hellaswag_val_full.txt --hellaswag",
        ),
    ),
    "acceptance": (
        ("Measure a model's own MTP layers", "acceptance model.gguf"),
        ("Measure a separate drafter", "acceptance model.gguf --drafter drafter.gguf"),
        (
            "Compare the drafter with its original, on your text",
            "acceptance model.gguf --drafter drafter.gguf --reference original-drafter/ -f chats.jsonl",
        ),
    ),
    "perplexity": (
        ("Measure the perplexity of a text", "perplexity model.gguf -f wiki.test.raw"),
        (
            "Measure the KL divergence from the original too",
            "perplexity model.gguf -f wiki.test.raw --chunks 32 --reference my-finetune/",
        ),
        (
            "Compare with a base file that llama-perplexity wrote",
            "perplexity model.gguf --kl-divergence-base base.kld --kl-divergence",
        ),
    ),
    "embed": (
        ("Print the embedding of one text", 'embed model.gguf -p "A cat sat on the mat."'),
        ("Embed each line of a file, as JSON", "embed model.gguf -f sentences.txt --json"),
        (
            "Compare the embeddings with the original's",
            "embed model.gguf -f sentences.txt --reference my-embedder/",
        ),
    ),
    "rerank": (
        (
            "Rank two passages",
            'rerank model.gguf -q "What do bees make?" -p "Bees make honey." -p "Cats purr."',
        ),
        ("Rank each line of a file", 'rerank model.gguf -q "What do bees make?" -f passages.txt'),
        (
            "Compare the order with the original's",
            'rerank model.gguf -q "What do bees make?" -f passages.txt --reference my-reranker/',
        ),
    ),
    "generate": (
        ("Ask a question through the chat template", 'generate model.gguf --chat -p "Why is the sky blue?"'),
        (
            "Continue a text with sampling",
            'generate model.gguf -p "Once upon a time" --temperature 0.8 --min-p 0.05 -n 200',
        ),
        ("Ask a vision model about an image", 'generate model.gguf --image cat.png -p "What is this?"'),
    ),
    "passkey": (
        ("Hide a key at three depths in texts of 1,024 and 4,096 tokens", "passkey model.gguf"),
        (
            "Try a longer text, and ask the original too",
            "passkey model.gguf --length 16384 --reference my-finetune/",
        ),
        ("See whether a quantized KV cache loses the key", "passkey model.gguf --cache-type q4_0"),
    ),
    "inspect": (
        ("Show a file's metadata and tensors", "inspect model.gguf"),
        ("Show what a checkpoint converts to, without reading its weights", "inspect Qwen/Qwen3-8B"),
        ("Show an imatrix's statistics as JSON", "inspect imatrix.gguf --json"),
    ),
    "verify": (
        ("Check a file by itself", "verify model.gguf"),
        ("Also compare each tensor with the original's", "verify model.gguf --reference my-finetune/"),
        ("Also run the file in your build of llama.cpp", "verify model.gguf --llama-cpp llama.cpp/build/bin"),
    ),
    "split": (
        ("Write shards of at most 48 GB", "split model.gguf --split-max-size 48GB"),
        ("Write shards of 100 tensors into a folder", "split model.gguf --split-max-tensors 100 -o shards/"),
        (
            "Keep the metadata in a small first shard",
            "split model.gguf --split-max-size 48GB --metadata-shard",
        ),
    ),
    "merge": (
        ("Join all shards, given any one of them", "merge model-00001-of-00003.gguf"),
        ("Name the joined file", "merge model-00001-of-00003.gguf -o whole.gguf"),
        ("Replace a file of that name", "merge model-00001-of-00003.gguf -o whole.gguf --force"),
    ),
    "edit": (
        (
            "Replace the chat template in the file itself",
            "edit model.gguf --chat-template template.jinja --in-place",
        ),
        ("Write a copy with a licence", "edit model.gguf --set general.license=mit -o licensed.gguf"),
        ("Write a copy without a key", "edit model.gguf --remove general.url -o copy.gguf"),
    ),
    "cache": (
        ("List what the cache holds", "cache"),
        ("Remove the least recently used entries, down to 10 GB", "cache prune --max-size 10GB"),
        ("Remove all entries", "cache clear"),
    ),
    "tokenize": (
        ("Print a text's token ids", "tokenize model.gguf -f text.txt"),
        ("Add no BOS, and read control tokens as plain text", "tokenize model.gguf -f text.txt --no-special"),
        ("Use the tokenizer of a model on the Hub", "tokenize Qwen/Qwen3-8B -f text.txt --json"),
    ),
    "doctor": (
        ("Check every backend of this machine", "doctor"),
        ("Check one GPU", "doctor --device cuda:0"),
        ("Time the operations too", "doctor --bench"),
    ),
    "list": (
        ("List the presets and the model families", "list"),
        ("List what -t takes", "list presets"),
        ("List the families as JSON", "list families --json"),
    ),
}
