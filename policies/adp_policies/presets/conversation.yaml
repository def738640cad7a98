# TensorRT-LLM's ConversationAwareADPRouter: new conversations in turn, later turns back to the same rank.
max_hold: 60s
conversations: {max_sessions: 65536}
filters:
  fair_share: {multiplier: 2}
picker:
  lowest: {ties: [rotation]}
