defaults: [base, _self_]
