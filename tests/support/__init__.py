"""What tests share: tiny models, adapters made by PEFT, the oracle, and real server processes."""
